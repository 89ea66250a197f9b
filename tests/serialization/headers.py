"""Rewriting the JSON header of a model or checkpoint file, with a correct checksum."""

import hashlib
import json
import math

HEADER_START = 58


def read_header(content):
    length = int.from_bytes(content[HEADER_START - 4 : HEADER_START], "little")
    return content[HEADER_START : HEADER_START + length]


def replace_header(content, header):
    """`header` is bytes, or a JSON value."""
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    arrays = content[HEADER_START + len(read_header(content)) :]
    message = content[46:54] + len(header).to_bytes(4, "little") + header + arrays
    return content[:14] + hashlib.sha256(message).digest() + message


def list_mutations(node):
    """Copies of a format 1 header with one value changed. They declare the same array bytes."""
    match node:
        case {"array": [dtype, *shape]}:
            layouts = [[dtype, *shape, 1], [dtype, *shape[::-1]], [dtype, math.prod(shape)]]
            layouts.append([dtype.translate(str.maketrans("fi", "if")), *shape])
            return [{"array": layout} for layout in layouts if layout != node["array"]]
        case {"object": [module, name, fields]}:
            return [
                {"object": [module, name, fields | {key: value}]}
                for key in fields
                for value in list_mutations(fields[key])
            ]
        case {"dict": pairs}:
            return [
                {"dict": [*pairs[:index], [key, value], *pairs[index + 1 :]]}
                for index, (key, original) in enumerate(pairs)
                for value in list_mutations(original)
            ]
        case dict():
            ((tag, items),) = node.items()
            return [{tag: value} for value in list_mutations(items)]
        case list():
            return [node[:-1]] * bool(node) + [
                [*node[:index], value, *node[index + 1 :]]
                for index in range(len(node))
                for value in list_mutations(node[index])
            ]
    return [value for value in (None, "x", 0, -1, 0.5, 99) if value != node]
