"""A batch script exports torch's rendezvous variables for `train`, and runs the other commands in one process."""

from pathlib import Path

from fastssl.cli import main
from support.images import make_file_names, make_noise_files, write_files


def test_commands_join_no_process_group_outside_torchrun(finished_run, monkeypatch, capsys):
    write_files(Path("photos"), make_noise_files(make_file_names("a", "b", count=6)))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("WORLD_SIZE", "8")
    main(["prepare", "photos"])
    main(["embed", str(finished_run), "photos", "--out", "features.npz"])
    main(["eval", str(finished_run), "--data", "photos"])
    output = capsys.readouterr().out
    assert Path("features.npz").exists() and "Prepared" in output and "kNN" in output
