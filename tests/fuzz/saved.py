"""What users save as JSON: loader states, samplers and file lists."""

import asyncio
import functools
import json

import numpy as np

import jaxstream as js
from jaxstream.order.arrays import digest
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, UNREADABLE, plainly
from tests.support import numbers, one_device, plain, state_after


@functools.cache
def _run(version):
    """Batches, and a state of theirs in that version."""
    batches = numbers(50).shuffle(0).repeat().batch(4).skip([3])
    step = {1: 30, 2: 10**12}[version]
    batches = batches.mask_documents([7, 8], from_step=5)
    state = state_after(batches, step)
    assert state["version"] == version
    return batches, state


def _meaning(text):
    """A key that is null is as good as absent, so that a later release may add options."""
    state = json.loads(
        text, object_hook=lambda pairs: {key: value for key, value in pairs.items() if value is not None}
    )
    return [state[key] for key in ("format", "order", "step", "definition")]


def _check_state(case, version, restore, names):
    batches, sound = _run(version)

    def resealed(random, data):
        """Another definition under the right checksum, as another release or another program might write it."""
        definition = plainly(json.loads, damage.json_value(random, json.dumps(sound["definition"]).encode()))
        text = plainly(lambda: json.dumps(definition, sort_keys=True))
        if text is UNREADABLE:
            return data
        checksum = digest(str(sound["step"]), text)[:12]
        return json.dumps({**sound, "definition": definition, "checksum": checksum}).encode()

    def other_version(random, data):
        return data.replace(b'"version": %d' % version, b'"version": %d' % (3 - version))

    def after_restoring():
        restore(loader, data)
        return loader.step, plain(next(loader))

    data = case.damaged(json.dumps(sound).encode(), *damage.JSON, resealed, resealed, other_version)
    whole = plainly(lambda: _meaning(data) == _meaning(json.dumps(sound)))
    with js.Loader(batches, one_device(), prefetch=0) as loader:
        right = sound["step"], plain(batches[sound["step"]])
        case.expect(after_restoring, names, right if whole is True else UNREADABLE)
        if case.refused:
            case.expect(lambda: loader.step, [], 0)


def _set_state(loader, data):
    state = plainly(json.loads, data)
    loader.set_state(data if state is UNREADABLE else state)


def state_1(case):
    _check_state(case, 1, _set_state, ["the state", "cannot restore step"])


def state_2(case):
    _check_state(case, 2, _set_state, ["the state", "cannot restore step"])


def state_file(case):
    async def load(loader, data):
        case.write({"state.json": data})
        await (await loader.load(case.folder))

    _check_state(case, 1, lambda *given: asyncio.run(load(*given)), ["state.json", "the state", "cannot restore step"])


def _built(saved):
    """The sampler that the constructors make of the saved arguments."""
    arguments = dict(saved)
    kind = getattr(js, arguments.pop("kind"))
    source = arguments.pop("source")
    return kind(_built(source) if isinstance(source, dict) else source, **arguments)


def _draws(sampler):
    drawn = sampler.at(np.r_[: min(len(sampler), 8), max(len(sampler) - 8, 0) : len(sampler)], epoch=3).tolist()
    assert all(0 <= index < sampler.num_records for index in drawn)
    return len(sampler), drawn


def sampler(case):
    sound = case.random.choice(
        [
            js.SequentialSampler(js.RandomSampler(9, seed=1, replacement=True, num_samples=12), start_index=2),
            js.DistributedSampler(js.SubsetRandomSampler(9, indices=[1, 8, 3], seed=2), num_shards=2),
            js.WeightedRandomSampler(js.SubsetSampler(9, indices=[4, 2]), weights=[0.5, 2], replacement=False),
            js.PKSampler(4, labels=["a", "b", "a", "c"], num_per_class=2, classes_per_batch=2),
        ]
    )
    data = case.damaged(sound.to_json().encode(), *damage.JSON)
    right = plainly(lambda: _draws(_built(json.loads(data)["sampler"])))
    case.expect(lambda: _draws(js.Sampler.from_json(data)), ["sampler"], right)


def file_list(case):
    def oracle(saved):
        assert all(isinstance(saved[key], list) for key in ("names", "classes"))
        labels = saved["labels"] and [saved["classes"].index(label) for label in saved["labels"]]
        return [saved["root"] + "/" + name for name in saved["names"]], labels or None

    def used(files):
        repr(files), files.split([1, 1], by="name")
        labels = js.records(files).batch(4)[0]["label"][: len(files)].tolist() if files.labels else None
        return list(files), labels

    sound = js.FileList("/data", ("cat/a.jpg", "cat/b.jpg", "dog/c.jpg")).labelled()
    data = case.damaged(sound.to_json().encode(), *damage.JSON)
    files = case.attempt(lambda: js.FileList.from_json(data), ["file list", "jaxstream-files"])
    if files is not REFUSED:
        case.expect(lambda: used(files), [], plainly(lambda: oracle(json.loads(data))))


PARSERS = state_1, state_2, state_file, sampler, file_list
