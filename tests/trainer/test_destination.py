"""Outputs go into streams, through links, and over files."""

import os
import stat
from pathlib import Path

import pytest

from shardwright.errors import ShardwrightError
from shardwright.trainer.inference.destination import Destination


def write(path):
    output = Destination(path)
    with output.file() as file:
        file.write("scores\n")
    output.say("done")


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe")
        assert reader.read() == "scores\n"
    assert (tmp_path / "pipe").is_fifo()


def test_standard_output_gets_the_output_alone(capfd):
    print("before", flush=True)
    write(Path("/dev/stdout"))
    assert capfd.readouterr() == ("before\nscores\n", "done\n")


def test_a_file_that_the_shell_opened_is_added_to(tmp_path):
    with (tmp_path / "log").open("a") as file:
        print("before", file=file, flush=True)
        write(Path(f"/dev/fd/{file.fileno()}"))
    assert (tmp_path / "log").read_text() == "before\nscores\n"


def test_a_link_stays_and_its_file_keeps_its_permissions(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    (tmp_path / "file").chmod(0o600)
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "scores\n"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_an_empty_folder_is_filled_in_place_and_a_full_one_is_refused(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "link").symlink_to("volume")
    inode = (tmp_path / "volume").stat().st_ino
    with Destination(tmp_path / "link").folder() as folder:
        (folder / "weights").write_text("1")
    assert os.listdir(tmp_path / "volume") == ["weights"]
    assert (tmp_path / "link").stat().st_ino == inode
    for taken in ("link", "volume/weights"):
        output = Destination(tmp_path / taken)
        with pytest.raises(ShardwrightError, match="exists already"), output.folder():
            pass
