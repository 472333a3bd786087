import os

from workbench.core.cache import entry_for, read_entry, write_entry


def test_a_folder_keeps_to_its_size_and_drops_what_went_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_MB", "1")
    (other := tmp_path / "thesis.zip").write_bytes(bytes(2**20))
    for number in range(60):
        write_entry(entry_for(number, tmp_path), {"data": os.urandom(50_000)})
        os.utime(entry_for(number, tmp_path), (number, number))
        assert read_entry(entry_for(0, tmp_path), "data")
        assert sum(file.stat().st_size for file in tmp_path.iterdir() if file != other) <= 2**20
    assert [entry_for(number, tmp_path).exists() for number in (1, 58)] == [False, True]
    assert other.exists()
