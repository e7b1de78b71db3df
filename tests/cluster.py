"""Real multi-process JAX on loopback."""

import socket

from tests.forks import Fork


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def launch(main, hosts, devices, *arguments):
    """Starts `hosts` processes, each with `devices` CPU devices, which join up and then call `main(*arguments)`."""
    address, config = free_address(), {"jax_platforms": "cpu", "jax_num_cpu_devices": devices}
    return [Fork(_host, address, hosts, host, main, arguments, config=config) for host in range(hosts)]


def _host(address, hosts, host, main, arguments):
    import jax

    jax.distributed.initialize(
        address, hosts, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    main(*arguments)


def local_pieces(array):
    """[[start, stop] for each axis, values] for each of this host's shards."""
    return [
        [[part.indices(size)[:2] for part, size in zip(shard.index, array.shape, strict=True)], shard.data]
        for shard in array.addressable_shards
    ]
