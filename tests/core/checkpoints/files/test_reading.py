import contextlib
import functools
import hashlib
import json
import operator
import os
import re
from collections import deque

import numpy as np
import pytest

from xaccel import CheckpointError
from xaccel.checkpoints.files import NewerFormatError, is_checkpoint, read, write

FILES = ["manifest.json", "model.safetensors", "state.safetensors"]
WRONG = [None, True, -1, 1.5, 10**30, "", "O", "<U0", "<f3", [], [[]], [2**62] * 2, {}, {"a": 1}]


@pytest.fixture
def folder(tmp_path, snapshot):
    write(tmp_path / "last", snapshot(1))
    return tmp_path / "last"


def places(node, path=()):
    """Yield the path to every value in a JSON document."""
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key)
            yield from places(node[key], (*path, key))


def put(path, value, document):
    functools.reduce(operator.getitem, path[:-1], document)[path[-1]] = value


@pytest.mark.parametrize("name", FILES)
def test_any_truncation_extension_or_altered_byte_names_the_file(folder, name):
    good = (folder / name).read_bytes()
    truncated = [good[:length] for length in range(len(good))]
    altered = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
    for data in [*truncated, *altered, good + b" "]:
        (folder / name).write_bytes(data)
        with pytest.raises(CheckpointError, match=name):
            read(folder)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("stand_in", ["nothing", "link", "folder", "pipe"])
def test_a_file_that_is_missing_or_not_plain_is_named(folder, name, stand_in):
    path, outside = folder / name, folder.parent / "outside"
    path.rename(outside)
    if stand_in == "link":
        path.symlink_to(outside)
    elif stand_in == "folder":
        path.mkdir()
    elif stand_in == "pipe":
        os.mkfifo(path)
    with pytest.raises(CheckpointError, match=name):
        read(folder)


def test_a_path_that_is_no_folder_is_named(folder):
    for path in (folder / "absent", folder / "model.safetensors"):
        with pytest.raises(CheckpointError, match=re.escape(f"no checkpoint folder at {path}")):
            read(path)


def test_the_documented_checksum_is_accepted(folder, forge):
    forge(folder, functools.partial(put, ("state", "items", 0, 1), 5))
    assert read(folder).state["value"] == 5


def test_a_newer_format_is_told_from_damage_whatever_else_changed(folder):
    (folder / "manifest.json").write_text('{"format": "xaccel-checkpoint", "version": 3}')
    assert is_checkpoint(folder)
    with pytest.raises(NewerFormatError, match=r"manifest\.json.*version 3.*Upgrade"):
        read(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_cannot_name_a_file_outside_its_folder(folder, forge, absolute):
    outside = (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    name = str(outside) if absolute else "../model.safetensors"

    def edit(fields):
        fields["files"][name] = fields["files"].pop("model.safetensors")
        fields["models"]["model"] = name

    forge(folder, edit)
    with pytest.raises(CheckpointError, match=re.escape(name)):
        read(folder)


def test_a_damaged_manifest_is_not_parsed(folder, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda _: pytest.fail("parsed"))
    with (folder / "manifest.json").open("a") as file:
        file.write("[]")
    with pytest.raises(CheckpointError, match="sha256"):
        read(folder)


def test_a_huge_manifest_is_refused_by_its_size(folder):
    os.truncate(folder / "manifest.json", 65 << 20)
    with pytest.raises(CheckpointError, match=r"manifest\.json.*over the limit"):
        read(folder)


@pytest.mark.parametrize("text", ["[" * 10**6, '{"a":' * 10**5, r'["\\","]\"]",' * 300], ids=len)
def test_a_deep_manifest_is_refused_even_with_the_right_checksum(folder, text):
    text = '{"format":"xaccel-checkpoint","version":1,"sha256":"' + "0" * 64 + '","state":' + text
    checksum = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(text.replace("0" * 64, checksum))
    with pytest.raises(CheckpointError, match=r"manifest\.json.*nested"):
        read(folder)


def test_a_wrong_value_anywhere_in_the_manifest_is_a_checkpoint_error(folder, snapshot, forge):
    saved = snapshot(1)
    saved.state["all"] = [2**60, np.inf, b"a", {(1,)}, deque(maxlen=2), np.array(["a"]), np.int8(1)]
    saved.state["ranks"] = [{}]  # So that `features` is not empty, as one of the wrong values is.
    write(folder, saved)
    good = (folder / "manifest.json").read_text()
    for place in places(json.loads(good)):
        for value in WRONG:
            (folder / "manifest.json").write_text(good)
            forge(folder, functools.partial(put, place, value))
            # Inside the state, many values are as valid as the one that they replace.
            in_state = place[0] == "state" and len(place) > 1 and place[-1] not in ("type", "key")
            if in_state:
                with contextlib.suppress(CheckpointError):
                    read(folder)
            else:
                with pytest.raises(CheckpointError, match=r"manifest\.json"):
                    read(folder)


def test_a_wrong_tensor_header_is_refused_even_with_the_right_checksum(folder, forge):
    good = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}

    def install(header):
        text = json.dumps(header).encode()
        data = len(text).to_bytes(8, "little") + text + bytes(8)
        (folder / "model.safetensors").write_bytes(data)
        seal = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        forge(folder, functools.partial(put, ("files", "model.safetensors"), seal))

    install(good)
    assert read(folder).models["model"]["w"].shape == (2,)
    headers = [{"w": {"dtype": "U8", "shape": [2**60], "data_offsets": [0, 2**60]}}]
    for place in places(good):
        for value in WRONG:
            headers.append(json.loads(json.dumps(good)))
            put(place, value, headers[-1])
    for header in [*headers, *WRONG]:
        install(header)
        with pytest.raises(CheckpointError, match=r"model\.safetensors"):
            read(folder)
