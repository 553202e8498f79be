"""What is owed to other sessions and to the outside world."""
