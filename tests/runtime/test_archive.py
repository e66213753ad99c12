"""The artifact's file: any bytes give a model or a clear error."""

import io
import json
import os
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import millihenry
from millihenry import ArtifactError
from millihenry.runtime import archive
from millihenry.runtime.artifact import Artifact

fuzz = settings(max_examples=300, derandomize=True, deadline=None, database=None)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.mh"
    shapes = [{0: torch.export.Dim("rows")}]
    millihenry.export(torch.nn.PReLU(), (torch.ones(3, 2),), dynamic_shapes=shapes).save(path)
    return path


def load_bytes(data, beside):
    (path := beside.with_name("other.mh")).write_bytes(data)
    return millihenry.load(path)


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def test_it_is_a_zip_file_of_plain_parts(saved):
    members = members_of(saved)
    assert {name.rpartition(".")[2] for name in members} == {"json", "py", "cubin", "safetensors"}
    assert json.loads(members["manifest.json"])["version"] == 2
    assert all(data.startswith(b"\x7fELF") for name, data in members.items() if name.endswith("cubin"))


def test_tensors_keep_their_values_and_strides():
    tensors = {
        "transposed": torch.randn(3, 4).t(),
        "empty": torch.empty(0, 3),
        "truth": torch.tensor(True),
        "complex": torch.randn(2, dtype=torch.complex128).conj(),
        "repeated": torch.randn(2).bfloat16().expand(3, 2),
    }
    artifact, details = archive.decode(archive.encode(Artifact("", (), tensors), {"note": '"[' * 200}))
    torch.testing.assert_close(artifact.constants, tensors, rtol=0, atol=0, check_stride=True)
    assert details == {"note": '"[' * 200}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_tensor_of_any_dtype_comes_back_or_is_refused(shape):
    refused = set()
    for dtype in {x for x in vars(torch).values() if isinstance(x, torch.dtype)}:
        raw = (torch.arange(torch.Size(shape).numel() * dtype.itemsize) % 2).byte()
        x = torch.empty(shape, dtype=dtype) if "qint" in str(dtype) or "quint" in str(dtype) else None
        x = raw.view(dtype).view(shape) if x is None else x
        try:
            data = archive.encode(Artifact("", (), {"x": x}))
        except ArtifactError:
            refused.add(dtype)
            continue
        back = archive.decode(data)[0].constants["x"]
        assert (back.dtype, back.shape) == (dtype, shape) and bytes(back.untyped_storage()) == bytes(raw.tolist())
    assert torch.bits8 in refused and not refused & {torch.float8_e8m0fnu, torch.uint64, torch.complex32}
    assert not shape or torch.float4_e2m1fn_x2 not in refused


@fuzz
@given(st.data())
def test_every_change_is_noticed(saved, data):
    good = saved.read_bytes()
    at = data.draw(st.integers(0, len(good) - 1) | st.integers(len(good) - 600, len(good) - 1))
    bad = good[:at] + data.draw(st.binary(max_size=4)) + good[at + data.draw(st.integers(0, 4)) :]
    for damaged in {bad, good[:at], good + b"\n"} - {good}:
        with pytest.raises(ArtifactError, match=r"other\.mh: .*(truncated|altered)"):
            load_bytes(damaged, saved)


@fuzz
@given(st.data())
def test_any_manifest_gives_a_model_or_an_artifact_error(saved, data):
    members = members_of(saved)
    place = manifest = json.loads(members["manifest.json"])
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        place = place[key]
    place[key] = data.draw(json_values)
    try:
        model = load_bytes(archive.pack(members | {"manifest.json": json.dumps(manifest).encode()}), saved)
    except ArtifactError as error:
        assert "artifact" in str(error)
    else:
        assert isinstance(model, millihenry.CompiledModel)


def test_other_files_and_newer_ones_are_named(saved):
    torch.save({}, pickled := io.BytesIO())
    with pytest.raises(ArtifactError, match="not a millihenry artifact"):
        load_bytes(pickled.getvalue(), saved)
    with zipfile.ZipFile(newer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("manifest.json", '{"format": "millihenry", "version": 3}')
    with pytest.raises(ArtifactError, match="version 3, newer than .*upgrade"):
        load_bytes(newer.getvalue(), saved)


def test_limits(saved):
    with pytest.raises(ArtifactError, match="nests deeper than the limit of 100"):
        load_bytes(archive.pack({"manifest.json": b"[" * 10**6}), saved)
    for limit in ("MAX_MEMBERS", "MAX_MEMBER_BYTES"):
        with mock.patch.object(archive, limit, 2), pytest.raises(ArtifactError, match="than the limit of 2"):
            millihenry.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, tmp_path):
    (path := tmp_path / "model.mh").write_bytes(b"old")
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(OSError, match="model.mh"):
        millihenry.load(saved).save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_saving_keeps_a_file_private_and_a_pipe_a_pipe(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    archive.write_atomically(private, b"new")
    assert private.read_bytes() == b"new" and private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        archive.write_atomically(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()
