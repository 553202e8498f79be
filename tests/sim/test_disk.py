"""The simulated disk keeps to its fault model."""

import random

from coordinator_sim.disk import DATABASE, SECTOR_BYTES, Disk


def after_power_losses(prepare):
    """Each state of the files that two hundred different power losses leave."""
    states = []
    for seed in range(200):
        disk = Disk()
        prepare(disk)
        disk.lose_power(random.Random(seed))
        states.append({name: bytes(file.visible) for name, file in disk.files.items()})
    return states


def test_unsynced_sectors_are_dropped_reordered_and_torn_and_synced_ones_never():
    old, new = b"o" * SECTOR_BYTES, b"n" * SECTOR_BYTES

    def overwrite_the_middle(disk):
        file = disk.open(DATABASE)
        file.change(0, old * 6)
        file.sync()
        file.change(SECTOR_BYTES, new * 2)
        file.change(SECTOR_BYTES * 3, new * 2)

    contents = [state[DATABASE] for state in after_power_losses(overwrite_the_middle)]
    shapes = {
        "".join({old: "o", new: "n"}.get(content[at : at + 512], "?") for at in range(0, len(content), 512))
        for content in contents
    }
    assert all(len(shape) == 6 and shape[0] == shape[5] == "o" for shape in shapes)
    assert {"oooooo", "onnnno"} <= shapes
    assert any(shape[1] == "o" and shape[4] == "n" for shape in shapes)
    assert any("?" in shape for shape in shapes)


def test_an_unsynced_truncation_may_be_undone():
    def truncate_and_write(disk):
        file = disk.open(DATABASE)
        file.change(0, b"abcdef")
        file.sync()
        file.change(2, None)
        file.change(2, b"X")

    contents = {state[DATABASE] for state in after_power_losses(truncate_and_write)}
    assert {b"abcdef", b"abXdef", b"abX", b"ab"} <= contents


def test_a_deleted_file_may_come_back_until_its_folder_is_synced():
    def delete(disk):
        disk.open("-wal").change(0, b"log")
        disk.open("-wal").sync()
        disk.delete("-wal")

    assert {state.get("-wal") for state in after_power_losses(delete)} == {None, b"log"}
    assert not any("-wal" in state for state in after_power_losses(lambda d: (delete(d), d.sync_folder())))
