import pytest

from napari_dgpmil.files import OutputExistsError, open_atomically, require_new_paths, write_atomically, write_new_file


def test_write_new_file_keeps_an_existing_file(tmp_path):
    write_new_file(path := tmp_path / "subdirectory/table.csv", b"first")
    with pytest.raises(OutputExistsError, match=r"table\.csv"):
        write_new_file(path, b"second")
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {"table.csv": b"first"}


def test_a_file_created_during_the_write_is_kept(tmp_path):
    path = tmp_path / "table.csv"
    with pytest.raises(OutputExistsError), open_atomically(path) as file:
        file.write(b"ours")
        path.write_bytes(b"theirs")
    assert path.read_bytes() == b"theirs"


def test_a_failed_write_leaves_the_previous_content_and_no_temporary_file(tmp_path):
    write_atomically(path := tmp_path / "store.json", b"previous")
    with pytest.raises(OSError, match="disk full"), open_atomically(path, overwrite=True) as file:
        file.write(b"partial")
        raise OSError("disk full")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"store.json": b"previous"}


def test_a_dangling_symlink_counts_as_an_existing_path(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "absent")
    with pytest.raises(OutputExistsError, match="link"):
        require_new_paths(tmp_path / "new", link)
