"""Carries an error from a worker process to its parent."""

import pickle
import traceback


def portable_error(error: BaseException) -> bytes:
    """A pickle of the error, with the worker's traceback as a note. One that will not unpickle is described."""
    import cloudpickle

    trace = "in a worker process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip()
    error.add_note(trace)
    try:
        pickled = cloudpickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(RuntimeError("".join(traceback.format_exception_only(error))))
    return pickled
