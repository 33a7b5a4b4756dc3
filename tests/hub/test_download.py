import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from llama_cpp._errors import ArgumentTypeError, ModelLoadError, RepositoryError
from llama_cpp._hub import download, resolve
from tests.support.process import run_python

REPO = "acme/model-GGUF"
SHARDS = [f"big/model-Q6-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
NAMES = [
    "README.md",
    "model-Q4.gguf",
    "model-Q8.gguf",
    "mmproj-Q8.gguf",
    "old/mmproj-Q8.gguf",
    "a [b] é#.gguf",
    *SHARDS,
]


def files(names, version=""):
    return {name: (name + version).encode() for name in names}


def content(path):
    return Path(path).read_bytes().decode()


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.publish(REPO, files(NAMES))


@pytest.fixture(params=["cache", "cache_dir", "local_dir"])
def place(request, tmp_path):
    return {} if request.param == "cache" else {request.param: tmp_path / "chosen"}


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("*Q4.gguf", "model-Q4.gguf"), ("*Q8*", "model-Q8.gguf"), ("a [b] é#.gguf", "a [b] é#.gguf")],
    ids=["glob", "a projector is no rival", "a name is no glob"],
)
def test_only_the_matching_file_is_downloaded_and_only_once(hub, place, pattern, name):
    result = resolve(REPO, pattern, **place)
    assert (content(result.model), result.mmproj, result.options) == (name, None, {})
    assert resolve(REPO, pattern, **place) == result
    assert hub.downloads == [name]


@pytest.mark.parametrize("pattern", ["*Q6*", SHARDS[0], SHARDS[1]])
def test_any_shard_brings_all_and_names_the_first(place, pattern):
    first = Path(resolve(REPO, pattern, **place).model)
    assert content(first) == SHARDS[0]
    assert sorted(map(content, first.parent.iterdir())) == SHARDS


def test_files_land_where_they_were_asked_for(tmp_path, cache):
    assert resolve(REPO, "*Q6*", local_dir=tmp_path / "local").model == str(tmp_path / "local" / SHARDS[0])
    assert Path(resolve(REPO, "*Q4*", cache_dir=str(tmp_path / "other")).model).is_relative_to(tmp_path / "other")
    assert not cache.exists()


def test_projector_and_additional_files(hub):
    result = resolve(REPO, "*Q8*", mmproj_filename="mmproj*", additional_files=["*.md", *SHARDS[1:]])
    assert (content(result.model), content(result.mmproj)) == ("model-Q8.gguf", "mmproj-Q8.gguf")
    assert result.options == {"n_ctx": 8192}
    assert sorted(hub.downloads) == sorted(["model-Q8.gguf", "mmproj-Q8.gguf", "README.md", *SHARDS])


def test_without_a_name_the_only_gguf_model_wins_over_safetensors(hub):
    hub.publish(REPO, files(["config.json", "model.safetensors", "mmproj.gguf", *SHARDS]))
    assert content(resolve(REPO).model) == SHARDS[0]


@pytest.mark.parametrize("pattern", ["*mmproj*", None])
def test_a_handler_prefers_the_top_level(pattern):
    assert content(download(REPO, pattern)) == "mmproj-Q8.gguf"
    assert content(download(REPO, "old/*")) == "old/mmproj-Q8.gguf"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filename": "*Q2*"}, rf"(?s)No file found in {REPO} that match \*Q2\*\n\nAvailable Files:\n.*model-Q4"),
        ({"filename": "model*"}, rf"(?s)Multiple files found in {REPO} matching model\*\n\nAvailable Files:\n.*Q4"),
        ({}, "Multiple files found"),
        ({"filename": "*Q4*", "mmproj_filename": "*f16*"}, "No file found"),
        ({"filename": "*Q4*", "additional_files": ["*.txt"]}, "No file found"),
        ({"filename": "*Q4*", "additional_files": ["*.gguf"]}, "Multiple files found"),
    ],
)
def test_a_bad_pattern_fails_before_any_download(hub, arguments, message):
    with pytest.raises(ModelLoadError, match=message):
        resolve(REPO, **arguments)
    assert hub.downloads == []


def test_a_missing_shard_is_named(hub):
    hub.publish(REPO, files(SHARDS[:2]))
    with pytest.raises(ModelLoadError, match=f"No file found.*{SHARDS[2]}"):
        resolve(REPO, "*Q6*")


@pytest.mark.parametrize("arguments", [{"filename": 4}, {"filename": "*Q4*", "additional_files": "README.md"}])
def test_wrong_types(arguments):
    with pytest.raises(ArgumentTypeError):
        resolve(REPO, **arguments)


def test_a_malformed_id_is_a_value_error():
    with pytest.raises(ValueError, match="Repo id must be"):
        resolve("a/b/c", "*")


@pytest.mark.parametrize(("repo", "revision", "cause"), [("acme/typo", None, "Repository"), (REPO, "v9", "Revision")])
def test_an_unknown_repository_is_a_file_not_found_error(repo, revision, cause):
    with pytest.raises(FileNotFoundError, match=f"{repo}.*{cause}NotFound"):
        resolve(repo, "*", revision=revision)


def test_a_listed_name_cannot_leave_the_folder(hub, tmp_path):
    hub.publish(REPO, files(["../up.gguf", str(tmp_path / "absolute.gguf")]))
    with pytest.raises(ModelLoadError, match="No file found"):
        resolve(REPO, "*.gguf", local_dir=tmp_path / "local")


def test_without_the_hub_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface-hub"):
        resolve(REPO, "*Q4*")


def test_revisions(hub, commit, place):
    def version(revision=None):
        return content(resolve(REPO, "*Q4*", revision=revision, **place).model).removeprefix("model-Q4.gguf")

    assert version() == ""
    hub.publish(REPO, files(NAMES, "new"))
    hub.publish(REPO, files(NAMES, "proposed"), "refs/pr/1")
    assert [version(), version("refs/pr/1"), version(commit)] == ["new", "proposed", ""]


def test_all_shards_come_from_one_commit_though_the_branch_moves(hub):
    hub.before_download = lambda name: hub.publish(REPO, files(NAMES, "new"))
    assert sorted(map(content, Path(resolve(REPO, "*Q6*").model).parent.iterdir())) == SHARDS


@pytest.mark.parametrize("outage", ["refused", "failing"])
def test_what_was_fetched_once_needs_no_hub(hub, place, outage):
    result = resolve(REPO, "*Q6*", mmproj_filename="mmproj*", **place)
    hub.failing = True
    if outage == "refused":
        hub.stop()
    assert resolve(REPO, "*Q6*", mmproj_filename="mmproj*", **place) == result
    assert download(REPO, "mmproj*", **place) == result.mmproj
    with pytest.raises(RepositoryError, match=r"cache lacks model-Q4\.gguf"):
        resolve(REPO, "*Q4*", **place)
    with pytest.raises(ModelLoadError, match="Multiple files"):
        resolve(REPO, "*.gguf", **place)


def test_an_update_that_was_not_fetched_does_not_spoil_offline_use(hub):
    result = resolve(REPO, "*Q4*")
    hub.publish(REPO, files(["renamed.gguf"]))
    with pytest.raises(ModelLoadError, match="No file found"):
        resolve(REPO, "*Q4*")
    hub.stop()
    assert resolve(REPO, "*Q4*") == result


def test_offline_each_file_is_found_at_the_last_commit_that_has_it(hub, place):
    old = resolve(REPO, "*Q4*", **place)
    resolve(REPO, "*Q8*", **place)
    hub.publish(REPO, files(NAMES, "new"))
    new = resolve(REPO, "*Q8*", **place)
    hub.stop()
    assert (resolve(REPO, "*Q4*", **place), resolve(REPO, "*Q8*", **place)) == (old, new)


def test_offline_a_later_download_of_the_hub_client_is_found(hub):
    ours = resolve(REPO, "*Q8*")
    hub.publish(REPO, files(NAMES, "new"))
    theirs = hf_hub_download(REPO, "model-Q4.gguf")
    hub.stop()
    assert (resolve(REPO, "*Q4*").model, resolve(REPO, "*Q8*")) == (theirs, ours)


def test_offline_a_shared_folder_gives_no_file_of_another_repository(hub, tmp_path):
    resolve(REPO, "*Q4*", local_dir=tmp_path)
    hub.stop()
    with pytest.raises(RepositoryError):
        resolve("acme/other", "*Q4*", local_dir=tmp_path)


def test_the_cache_is_shared_with_the_hub_client(hub, cache):
    theirs = hf_hub_download(REPO, "model-Q4.gguf")
    hub.failing = True
    assert resolve(REPO, "*Q4*").model == theirs
    shutil.rmtree(cache)
    hub.failing = False
    ours = resolve(REPO, "*Q8*").model
    assert hf_hub_download(REPO, "model-Q8.gguf", local_files_only=True) == ours
    assert scan_cache_dir(cache).warnings == []


def test_progress_bar_then_offline_mode(hub):
    code = f"from llama_cpp._hub import resolve; print(open(resolve({REPO!r}, '*Q4*').model).read())"
    online = run_python(code, env={"HF_HUB_DISABLE_PROGRESS_BARS": "0", "TQDM_POSITION": "-1"})
    assert "model-Q4.gguf: 100%" in online.stderr
    hub.publish(REPO, files(NAMES, "new"))
    offline = run_python(code, env={"HF_HUB_OFFLINE": "1"})
    assert (offline.stdout, offline.stderr) == ("model-Q4.gguf\n", "")
