"""Parsers that go wrong at seed 2, each in a way that the harness has to notice."""

import ctypes
import json

import numpy as np

import jaxstream as js


def _at_seed_2(case, fault, names=("a.tsv",)):
    case.expect(fault if case.seed == 2 else lambda: "right", names, "right")


def wrong_result(case):
    _at_seed_2(case, lambda: "wrong")


def foreign_error(case):
    _at_seed_2(case, lambda: json.loads("x"), ["Expecting value"])


def accidental_error(case):
    _at_seed_2(case, lambda: js.Vocabulary({}).decode([None]), ["int()"])


def nameless_error(case):
    _at_seed_2(case, lambda: js.Vocabulary({"a": -1}))


def huge_allocation(case):
    _at_seed_2(case, lambda: np.empty(1 << 29, np.uint8).size and "right")


def segfault(case):
    _at_seed_2(case, lambda: ctypes.string_at(8, 2))


def hang(case):
    def spin():
        while True:  # It makes no calls, since printing the stack in the middle of one can crash Python 3.13.
            pass

    _at_seed_2(case, spin)
