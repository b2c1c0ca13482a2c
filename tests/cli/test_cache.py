"""`intel-spec cache`."""

import os
import re

import pytest
from filelock import FileLock

from intel_spec import Session
from intel_spec.environment import cache_root
from intel_spec.runtime.inventory import list_items
from support.gguf_files import save_gguf
from support.hub import LocalHub

KEY = "0123456789abcdef"

pytestmark = pytest.mark.usefixtures("empty_cache")


def write(file, size=10):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"x" * size)
    return file


def kinds():
    return {(item.name, item.kind) for item in list_items()}


def test_all_that_a_model_has_left_is_listed_and_removed_by_its_name(
    library, cli, checkpoint, monkeypatch, tmp_path
):
    (tmp_path / "gguf").mkdir()
    save_gguf(tmp_path / "gguf" / "m-Q8_0.gguf", "Q8_0")
    with LocalHub({"a/one": checkpoint(), "a/two": tmp_path / "gguf"}, monkeypatch, tmp_path / "h"):
        Session("a/two").close()
        with Session("a/one") as session:
            due = session.generate("Hi", max_new_tokens=4).token_ids
            assert "a/one is loaded by a running process" in cli("cache", "--remove", "a/one")[2]
        one = {("a/one", "int8 export"), ("a/one", "packed weights")}
        two = {("a/two:m-Q8_0.gguf", "tokenizer"), ("a/two:m-Q8_0.gguf", "packed weights")}
        assert kinds() >= one | two
        assert cli("cache", "--remove", "ONE")[0] == 0
        assert (kinds() & one, kinds() & two) == (set(), two)
        assert Session("a/one").generate("Hi", max_new_tokens=4).token_ids == due


def test_the_list_gives_sizes_and_the_last_use_with_the_latest_first(cli):
    assert cli("cache")[:2] == (0, f"Nothing is stored in {cache_root()}.\n")
    old = write(cache_root() / "drafts" / f"old-{KEY}" / "weights", 3_000_000)
    write(cache_root() / "models" / f".killed-{KEY}.partial" / "new" / "weights", 2_000_000)
    for path in old, old.parent:
        os.utime(path, (1e9, 1e9))
    _, first, second, _, total = cli("cache")[1].splitlines()
    assert first.endswith("2 MB  unfinished export  killed")
    assert re.fullmatch(r"2001-09-0\d \d\d:\d\d +3 MB  draft +old", second)
    assert total == f"5 MB in {cache_root()}"


def test_nothing_goes_but_our_own_entries(cli, tmp_path):
    """The cache may be a folder with the user's own models, or hold links to them."""
    root, outside = cache_root(), write(tmp_path / f"far-{KEY}" / "weights")
    names = "models/mine/weights", "text/notes.txt", "packed/mine.bin", "compiled/a.out", "notes"
    kept = [outside, *(write(root / name) for name in names)]
    ours = write(root / "models" / f"ours-{KEY}" / "weights").parent
    (ours / "link").symlink_to(outside.parent)
    (root / "models" / f"linked-{KEY}").symlink_to(outside.parent)
    (root / "drafts").symlink_to(tmp_path)
    write(root / "text" / KEY / "0.npz")
    assert {name for name, _ in kinds()} == {"ours", "text"}
    for name in "mine", "linked", "far", "models", "..", "../..", "*", "", root, outside.parent:
        assert cli("cache", "--remove", name)[0] == 1
    assert cli("cache", "--remove", "ours", "text")[0] == 0
    assert (kinds(), ours.exists(), all(map(os.path.exists, kept))) == (set(), False, True)


def test_a_wrong_name_or_a_running_export_removes_nothing(cli):
    for maker in "ab":
        manifest = write(cache_root() / "models" / f"same-{KEY[:-1]}{maker}" / "intel_spec.json")
        manifest.write_text(f'{{"target": {{"source": "{maker}/same"}}}}')
    assert "could mean a/same or b/same" in cli("cache", "--remove", "same")[2]
    assert "Did you mean b/same?" in cli("cache", "--remove", "a/same", "b/sam")[2]
    with FileLock(f"{manifest.parent}.lock"):
        assert "is writing b/same" in cli("cache", "--remove", "a/same", "b/same")[2]
    assert len(list_items()) == 2
