"""What befalls bytes, text, JSON and files. Each function takes a `random.Random` first."""

import codecs
import copy
import math
import re
from pathlib import Path

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
HUGE = (2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63))
REALS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, math.inf, -math.inf, math.nan)
WORDS = ("", " ", "x", "../x", "a/b:0", "é\n", "\0", '"', "%0", "x" * 300)
_TOKEN = re.compile(rb'"[^"\n]*"|-?[0-9][0-9.e-]*|\w+|\S')


def integer(random, old):
    """Small or huge. A size in between would only make a valid model slow."""
    near = [old - 1, old + 1, -old, 2 * old] if abs(old) < 1000 else []
    return random.choice(random.choice([near or HUGE, range(-2, 6), range(-2, 6), HUGE]))


def sequence(random, items):
    """With an item lost, repeated or moved, or with none."""
    items = list(items)
    if not items:
        return items
    place = random.randrange(len(items))
    match random.choice(["lose", "lose", "repeat", "repeat", "move", "move", "empty"]):
        case "lose":
            del items[place]
        case "repeat":
            items.insert(place, items[place])
        case "move":
            items.insert(random.randrange(len(items)), items.pop(place))
        case "empty":
            items.clear()
    return items


def binary(random, content):
    """What disks, transfers and editors do."""
    start = random.randrange(len(content) or 1)
    end = start + random.choice([1, 1, 2, 4, 8, 64])
    before, part, after = content[:start], content[start:end], content[end:]
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in part[:1]) + part[1:]
    noise = random.randbytes(len(part))
    if random.random() < 0.9:
        parts = [flipped, flipped, noise, noise, bytes(len(part)), b"\xff" * len(part)]
        return before + random.choice([*parts, b"", part * 2, part + noise]) + after
    crlf = content.replace(b"\n", b"\r\n")
    wide = content.decode("latin-1").encode("utf-16")
    tails = [before + bytes(len(content) - start), content + noise, content * 2]
    wholes = [b"", LFS_POINTER, b"<html>Not found</html>", codecs.BOM_UTF8 + content, crlf, wide]
    return random.choice([before, random.choice(tails), random.choice(wholes)])


def text(random, content):
    """A token or a line is changed, or else any bytes."""
    if random.random() < 0.25:
        return binary(random, content)
    if random.random() < 0.1:
        return b"".join(sequence(random, content.splitlines(keepends=True)))
    token, other = random.choices(list(_TOKEN.finditer(content)), k=2)
    old = token.group()
    options = [b"", old * 2, other.group(), other.group(), old * 20_000]
    if old.isdigit():
        numbers = [integer(random, int(old)), random.choice([*REALS, 10**30])]
        options = [b"", *(str(number).encode() for number in numbers)]
    return content[: token.start()] + random.choice(options) + content[token.end() :]


def fields(random, value):
    """A JSON value with one change, at any depth."""
    if isinstance(value, dict | list) and value and random.random() < 0.85:
        value = copy.copy(value)
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.1:
            del value[key]
        else:
            value[key] = fields(random, value[key])
        return value
    if random.random() < 0.3:
        return random.choice([None, True, 1, 1.5, "1", [], {}, [value], {"a": value}, 10**400])
    match value:
        case int():
            return integer(random, value)
        case float():
            return random.choice([*REALS, value * 2, -value, 1e308, 5e-324])
        case list():
            return sequence(random, value)
        case dict():
            return value | {random.choice(WORDS): 1}
    return random.choice(WORDS)


def file(random, path):
    """One of a folder's files is changed, lost, or replaced by a folder or by its neighbour."""
    content, neighbours = path.read_bytes(), sorted(filter(Path.is_file, path.parent.iterdir()))
    match random.choice([*["bytes"] * 12, "lost", "folder", "neighbour"]):
        case "bytes":
            path.write_bytes(binary(random, content))
        case "lost":
            path.unlink()
        case "folder":
            path.unlink()
            path.mkdir()
        case "neighbour":
            path.write_bytes(random.choice(neighbours).read_bytes())
