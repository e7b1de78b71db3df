"""How a tokenizer's files get from the Hub to `prepare`, and from there to its workers."""

import hashlib
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import pytest

import jaxstream as js
from tests.storage.servers import Server, answer
from tests.text.chats import PLAIN, chats, turns
from tests.text.models import GPT2, added, downloaded, numbered
from tests.text.test_prepare import TEXT, contents, prepared

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

MODEL = {
    "version": "1.0",
    "added_tokens": [added(1, "</s>"), added(2, "END")],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": numbered("?", "</s>", "END", "a")},
}
FILES = {
    "tokenizer.json": json.dumps(MODEL),
    "tokenizer_config.json": json.dumps({"eos_token": "END", "chat_template": PLAIN}),
}


class ModelHub:
    """One model's commits. The files that are `failing` get a 503."""

    def __init__(self):
        self.commits = [FILES]
        self.failing = set()
        self.next_commit = None

    def reply(self, request):
        revision, _, name = request.path.partition("/resolve/")[2].partition("/")
        commit = len(self.commits) - 1 if revision == "main" else int(revision)
        if self.next_commit and request.command == "GET":
            self.commits.append(self.next_commit)
        if name in self.failing:
            return answer(503)
        if name not in self.commits[commit]:
            return answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=f"{commit:040d}")
        data = self.commits[commit][name].encode()
        return answer(200, data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=f"{commit:040d}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = ModelHub()
    with Server(tmp_path) as server:
        server.around = lambda request, serve: model.reply(request)
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between its tries.
        yield model


def ending(folder):
    return chats(folder, [turns("a", "a")], tokenizer="org/model")[0][-1]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(tmp_path, hub, name):
    hub.failing = {name}
    with pytest.raises(ConnectionError, match=f"whether org/model has {name}; try again"):
        ending(tmp_path)
    hub.failing = set()
    assert ending(tmp_path) == 2
    hub.failing = {*FILES, "chat_template.jinja"}
    assert ending(tmp_path) == 2  # The cache now knows each file, and which are absent.


def test_all_the_files_are_of_one_commit(tmp_path, hub):
    hub.next_commit = {**FILES, "tokenizer_config.json": json.dumps({"eos_token": "</s>", "chat_template": PLAIN})}
    assert ending(tmp_path) == 2
    assert ending(tmp_path) == 1


def test_offline_the_cache_is_enough_once_it_has_the_config(tmp_path, hub, monkeypatch):
    def ending_offline(name):
        huggingface_hub.hf_hub_download("org/model", name)
        with monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return ending(tmp_path)

    with pytest.raises(ConnectionError, match=r"tokenizer_config\.json"):
        ending_offline("tokenizer.json")
    assert ending_offline("tokenizer_config.json") == 2


class Measuring(ThreadPoolExecutor):
    largest = 0

    def submit(self, *call):
        self.largest = max(self.largest, len(pickle.dumps(call)))
        return super().submit(*call)


@pytest.mark.parametrize("kind", ["model", "vocabulary"])
def test_no_task_carries_the_tokenizer(tmp_path, kind):
    words = ["line", "STOP", "a\nb", *map(str, range(20_000))]
    tokenizer = downloaded(GPT2) if kind == "model" else js.Vocabulary(numbered(*words), special={"eos": "STOP"})
    options = {"tokenizer": tokenizer, "shard_bytes": 2000, "bos_id": 7, "add_bos": True, "special_tokens": "ids"}
    prepared(tmp_path, "a.txt", TEXT + b"STOP 1", **options)
    with Measuring(1) as executor:
        js.prepare(tmp_path / "a.txt", tmp_path / "sent", executor=executor, progress=False, **options)
    assert 0 < executor.largest < 5000 and contents(tmp_path / "sent") == contents(tmp_path / "out")
