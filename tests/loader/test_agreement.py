"""The check between hosts at the first `next`, on three real processes that go through every case once."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from jaxstream.loader import coordination
from tests.cluster import launched
from tests.support import finish, numbers, state_after

HOSTS = 3
CASES = {}


def case(*expected, waits=False):
    """Every host must be refused with these words, or with none, be accepted. With `waits`, some host never comes."""

    def register(function):
        CASES[function.__name__] = (function, expected, waits)
        return function

    return register


def define(seed=0, count=60):
    return numbers(count).shuffle(seed).batch(6)


def on(devices):
    return NamedSharding(Mesh(np.array(devices), ("data",)), P("data"))


def read(batches, sharding=None, **options):
    with js.Loader(batches, sharding, **options) as loader:
        next(loader)
        next(loader)


def barrier():
    multihost_utils.sync_global_devices("barrier")


@case()
def equal_loaders(host):
    read(define())


@case("sampler.seed on host", "hosts-differ")
def other_seeds(host):
    read(define(seed=host))


@case("sampler.seed on host", "hosts-differ")
def other_seeds_in_the_second_round_of_a_loop(host):
    for seed in (0, host):
        read(define(seed))


@case("step on host", "hosts-differ")
def one_other_start_step(host):
    read(define(), start_step=10 * (host == 1))


@case("records on host", "hosts-differ")
def less_data_on_one_host(host):
    read(define(count=60 - (host == 2)))


@case("hosts-differ")
def a_refusal_stays(host):
    with js.Loader(define(), start_step=host) as loader:
        with pytest.raises(ValueError, match="step on host"):
            next(loader)
        next(loader)


@case()
def other_seeds_allowed(host):
    with js.allow("hosts-differ"):
        loader = js.Loader(define(seed=host))
    with loader:
        next(loader)


@case()
def a_restore(host):
    with js.Loader(define(), start_step=host) as loader:
        loader.set_state(state_after(define(), 4))
        next(loader)
        loader.set_state(state_after(define(), 2))
        next(loader)


@case("step on host", "hosts-differ")
def a_restore_on_one_host(host):
    with js.Loader(define()) as loader:
        if host == 0:
            loader.set_state(state_after(define(), 4))
        next(loader)


@case("step on host", "hosts-differ")
def a_later_restore_of_other_states(host):
    with js.Loader(define()) as loader:
        next(loader)
        loader.set_state(state_after(define(), 4 + host))
        next(loader)


@case("sampler.seed on host", "hosts-differ")
def other_seeds_and_a_next_from_another_thread(host):
    with js.Loader(define(seed=host)) as loader, ThreadPoolExecutor() as pool:
        pool.submit(next, loader).result() if host else next(loader)


@case(waits=True)
def a_next_from_another_thread(host):
    with js.Loader(define()) as loader, ThreadPoolExecutor() as pool:
        pool.submit(next, loader).result() if host else next(loader)


@case()
def a_host_outside_the_mesh_has_another_definition(host):
    read(define(seed=int(host == 2)), on(jax.devices()[:2]))


@case()
def a_host_outside_the_mesh_makes_no_loader(host):
    if host:
        read(define(), on(jax.devices()[1:]))


@case(waits=True)
def one_host_peeks_with_a_loader_of_its_own(host):
    if host == 0:
        read(define(seed=9), start_step=3)
    read(define())


@case(waits=True)
def one_host_peeks_before_a_restore(host):
    with js.Loader(define()) as loader:
        if host == 0:
            next(loader)
        loader.set_state(state_after(define(), 4))
        next(loader)


@case(waits=True)
def one_host_makes_an_extra_loader_in_a_loop(host):
    loaders = {seed: js.Loader(define(seed)) for seed in ([7, 0] if host == 0 else [0])}
    for loader in loaders.values():
        next(loader)


@case(waits=True)
def loaders_are_made_in_other_orders(host):
    loaders = {seed: js.Loader(define(seed)) for seed in ([1, 0] if host == 0 else [0, 1])}
    next(loaders[0])
    next(loaders[1])


@case(waits=True)
def loaders_are_first_read_in_other_orders(host):
    train = js.Loader(define(0), start_step=3)
    held_out = js.Loader(define(1))
    for loader in [train, held_out] if host else [held_out, train]:
        next(loader)


@case(waits=True)
def other_data_is_made_and_read_in_other_orders(host):
    for count in [60, 30] if host else [30, 60]:
        read(define(count=count))


@case(waits=True)
def other_data_comes_in_other_orders_in_a_while_loop(host):
    counts = [60, 30] if host else [30, 60]
    while counts:
        read(define(count=counts.pop()))


@case(waits=True)
def hosts_take_turns_in_a_loop(host):
    for turn in range(HOSTS):
        if turn == host:
            read(define(seed=turn))
            read(define(), on(jax.local_devices()))
        barrier()


@case("get the same rows", "jax.devices()", "same-rows")
def own_meshes(host):
    read(define(), on(jax.local_devices()))


@case("same-rows")
def own_meshes_and_one_shard(host):
    read(numbers(60).sample(js.DistributedSampler(60, num_shards=3, shard_id=0)).batch(6), on(jax.local_devices()))


@case()
def own_meshes_allowed(host):
    with js.allow("same-rows"):
        batches = define()
    read(batches, on(jax.local_devices()))


@case()
def own_meshes_and_own_rows(host):
    local = on(jax.local_devices())
    read(define(seed=host), local)
    read(numbers(60, start=100 * host).batch(6), local)
    read(numbers(60).map(lambda row: row["x"] + host).batch(6), local)
    read(numbers(60).sample(js.DistributedSampler(60, num_shards=HOSTS)).batch(6), local)


@case(waits=True)
def one_host_evaluates_on_its_own_mesh(host):
    if host == 0:
        read(define(), on(jax.local_devices()))


@case()
def no_data_is_sampled(host):
    class Untouched:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return index

        @property
        def fingerprint(self):
            assert not defined, "the check has asked for a fingerprint"
            return "data"

    defined = False
    batches = js.records(Untouched()).batch(6)
    defined = True
    read(batches)


def outcome(function):
    """Runs a case on a new thread, whose stack is in no loop, as that of a script's own code is not."""

    def run():
        try:
            function(jax.process_index())
        except BaseException as error:
            errors.append(f"{type(error).__name__}: {error}")

    errors = []
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return errors[0] if errors else None


def main():
    outcomes = {}
    for name, (function, _, waits) in CASES.items():
        coordination.PATIENCE = 0.2 if waits else 60
        barrier()
        outcomes[name] = outcome(function)
    coordination.PATIENCE = 0.2
    if jax.process_index() == HOSTS - 1:
        barrier()
    outcomes["late"] = outcome(lambda host: read(define(seed=int(host == HOSTS - 1))))
    if jax.process_index() < HOSTS - 1:
        barrier()
    print("REPORT", json.dumps(outcomes))


def test_only_hosts_that_are_known_to_differ_are_refused():
    with launched(main, HOSTS, 1) as processes:
        reports = [json.loads(finish(process).partition("REPORT")[2].splitlines()[0]) for process in processes]
    wrong = [
        (name, host, report[name])
        for name, (_, expected, _) in CASES.items()
        for host, report in enumerate(reports)
        if (report[name] is None) == bool(expected) or not all(words in report[name] for words in expected)
    ]
    assert wrong == []
    assert [report["late"] is None for report in reports] == [True, True, False]
