"""The public samplers: orders over records that are pure functions of seed, epoch and position."""

from jaxstream.samplers import wrapped as wrapped  # `Sampler.wrap` finds its classes once they are defined.
