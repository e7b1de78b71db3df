"""Seeded ways to damage a file. Each takes a `random.Random` and bytes, and returns other bytes."""

import json
import re

_OTHER_KINDS = [b"\x1f\x8b\x08\0\0\0\0\0\0\x03", b"\x93NUMPY", b"PAR1\x15", b"\xff\xfe", b"\xef\xbb\xbf", b"{", b"["]
_ODD_CHARACTERS = [
    *(character.encode() for character in "\0\t\n\r \"'\\,-./:[]{}\x1c\x85\xa0\u0663\u2028\ufeff"),
    *(b"\r\n", b"\n\n", b"\xff", b"\xc3", b"\\ud800", b"[" * 5000),
]
_ODD_JSON = [
    *("null", "true", "false", "0", "1", "-1", "1.0", "0.5", "1e999", "NaN", "9" * 400, "9" * 5000),
    *('""', '"x"', '"1"', '"../x.tsv"', '"\\u0000"', '"\\ud800"', json.dumps("x" * 10_000)),
    *("[]", "{}", "[0]", '["x"]', "[[]]", "[null]", "[{}]", '{"x": 1}', '{"x": {}}', "[1, [2]]"),
]
_HOLE = "a hole for damage"


def boundary(random, near):
    """An integer at which arithmetic tends to go wrong, or one that is close to the right one."""
    power = 2 ** random.choice([7, 8, 15, 16, 26, 31, 32, 33, 40, 61, 62, 63, 64])
    close = [near - 1, near + 1, near - 2, near + 2, near * 2, near // 2, -near, 0, 1, -1]
    return random.choice([power - 1, power, power + near, -power, *close])


def _stretch(random, data):
    start = random.randint(0, len(data))
    return start, min(start + random.choice([1, 2, 4, 8, 16, 512, random.randint(0, len(data))]), len(data))


def anywhere(random, data):
    """What a bad disk, a broken download or a careless script does, knowing nothing of the format."""
    (start, stop), elsewhere = _stretch(random, data), data[slice(*_stretch(random, data))]
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in data[start : start + 1])
    return random.choice(
        [
            *[data[:start] + flipped + data[start + 1 :]] * 4,
            data[:start],
            data[: -random.choice([1, 2, 4, 8, 512, 1024, len(data) + 1])],
            data[:start] + data[stop:],
            data[:start] + elsewhere + data[start:],
            data[:start] + elsewhere + data[start + len(elsewhere) :],
            data[:start] + random.choice([b"\0", b"\xff"]) * (stop - start) + data[stop:],
            data[:start] + random.randbytes(stop - start) + data[stop:],
            data + random.choice([data, elsewhere, bytes(stop - start)]),
            (head := random.choice(_OTHER_KINDS)) + data[random.choice([0, len(head)]) :],
        ]
    )


def integers(*fields):
    """Damage to one of a binary format's little-endian integers, each given as (offset, bytes)."""

    def damage(random, data):
        at, width = random.choice(fields)
        value = boundary(random, int.from_bytes(data[at : at + width], "little")) % 256**width
        return data[:at] + value.to_bytes(width, "little") + data[at + width :]

    return damage


def array(start, stop, width):
    """The fields of `integers` for an array."""
    return [(at, width) for at in range(start, stop, width)]


def number(random, data):
    """Rewrites one of the decimal numbers in a text."""
    if not (found := list(re.finditer(rb"\d{1,18}", data))):
        return data
    match = random.choice(found)
    odd = random.choice(["", "+1", "1_0", "1.0", "0x1", "\u0663", "\xb2", "9" * 19, "9" * 5000, "True"])
    text = odd if random.random() < 0.25 else str(boundary(random, int(match[0])))
    return data[: match.start()] + text.encode() + data[match.end() :]


def character(random, data):
    at = random.choice([0, len(data), *(random.randint(0, len(data)) for _ in range(6))])
    return data[:at] + random.choice(_ODD_CHARACTERS) + data[at + random.randint(0, 1) :]


def line(random, data):
    """Drops, repeats or moves a line."""
    lines = data.splitlines(keepends=True) or [b""]
    chosen = lines.pop(random.randrange(len(lines)))
    for _ in range(random.randint(0, 2)):
        lines.insert(random.randint(0, len(lines)), chosen)
    return b"".join(lines)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def json_value(random, data):
    """Removes or replaces one value of a JSON text, or adds one, and leaves it JSON."""
    try:
        places = list(_places(root := [json.loads(data)]))
    except (ValueError, RecursionError):  # Earlier damage has done enough.
        return data
    (parent, key), (other, other_key) = random.choice(places), random.choice(places)
    old, depth = parent[key], random.choice([40, 400, 900, 100_000])
    choices = [
        *random.sample(_ODD_JSON, 5),
        *(str(boundary(random, old)) for _ in range(5) if isinstance(old, int)),
        *(json.dumps(value) for value in (other[other_key], [old], str(old)[:99])),
        random.choice(["[" * depth + "]" * depth, '{"of": ' * depth + "0" + "}" * depth]),
    ]
    action = random.random() if parent is not root else 1
    if action < 0.15:
        del parent[key]
    elif action < 0.2 and isinstance(parent, list):
        parent.insert(key, old)
    elif action < 0.2:
        parent["x"] = _HOLE
    else:
        parent[key] = _HOLE
    return json.dumps(root[0]).replace(f'"{_HOLE}"', random.choice(choices)).encode()


def json_line(random, data):
    """Does that to one line of JSON Lines."""
    lines = data.split(b"\n")
    at = random.randrange(len(lines))
    lines[at] = json_value(random, lines[at])
    return b"\n".join(lines)


def tar_header(random, data):
    """Changes a field of a header, and gives it the right checksum, as a faulty writer would."""
    if not (starts := [at for at in range(0, len(data) - 511, 512) if data[at + 257 : at + 262] == b"ustar"]):
        return data
    header = bytearray(data[(at := random.choice(starts)) : at + 512])
    size = boundary(random, int(re.match(b"[0-7]*", header[124:136])[0] or b"0", 8))
    names = [b"", b".", b"/", b"a/", b"a/0.txt", b"a/.txt", b"a/0", b"a/0.", b"__a__/0.txt", b"\xff.txt", b"0.__key__"]
    start, width, value = random.choice(
        [
            (124, 12, b"%011o" % size),
            (124, 12, b"\x80" + (size % 2**88).to_bytes(11)),
            (124, 12, random.choice([b"", b" ", b"8", b"0o1", b"1_0", b"\xff" * 12, b"1 1"])),
            *[(156, 1, bytes([random.choice(b"\x0001234567xgXLKSVDMA")]))] * 2,
            (0, 100, random.choice(names)),
            (345, 155, random.choice(names) * (header[262] == 0)),  # GNU has no prefix, though `tarfile` reads one.
        ]
    )
    header[start : start + width] = value[:width].ljust(width, b"\0")
    header[148:156] = b"%06o\0 " % (sum(header) - sum(header[148:156]) + 256)
    return data[:at] + header + data[at + 512 :]


def pax_entry(random, data):
    if not (found := list(re.finditer(rb"\d+ path=[^\n]*\n", data))):
        return data
    start, stop = random.choice(found).span()
    size = b"%d" % boundary(random, 1)
    key, value = random.choice([(b"size", size), (b"path", b""), (b"path", b"b.txt"), (b"GNU.sparse.size", size)])
    first = b"%d %s=%s\n" % (max(len(key + value) + 5, 10), key, value.rjust(5 - len(key), b"0"))
    rest = stop - start - len(first)
    entries = first + (b"%d comment=" % rest).ljust(rest - 1, b".") + b"\n"
    if rest < 12 or random.random() < 0.3:
        entries = number(random, data[start:stop]).ljust(stop - start)[: stop - start]
    return data[:start] + entries + data[stop:]


TEXT = anywhere, character, line, number
JSON = anywhere, character, *[json_value] * 6
JSON_LINES = *TEXT, json_line, json_line
