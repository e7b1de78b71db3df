"""Real multi-process JAX on loopback."""

import json
import socket
import sys

from tests.support import start_python


def launch(module, hosts, devices, settings):
    """Starts `hosts` processes of a module that calls `join`, each with `devices` CPU devices."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return [
        start_python("-m", module, address, hosts, host, json.dumps(settings), env=environment) for host in range(hosts)
    ]


def join():
    """Joins the cluster that `launch` started, and returns its settings."""
    import jax

    address, hosts, host, settings = sys.argv[1:]
    jax.distributed.initialize(
        address, int(hosts), int(host), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    return json.loads(settings)


def local_pieces(array):
    """[[start, stop] for each axis, values] for each of this host's shards."""
    return [
        [[part.indices(size)[:2] for part, size in zip(shard.index, array.shape, strict=True)], shard.data]
        for shard in array.addressable_shards
    ]
