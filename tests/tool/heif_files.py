"""Takes HEIC and AVIF files apart, and builds ones laid out as a phone's are."""

import io
import struct

from photo_tool import reader


def box(kind, *parts):
    data = b"".join(parts)
    return struct.pack(">I4s", 8 + len(data), kind) + data


def versioned(kind, *parts, version=0, flags=0):
    return box(kind, struct.pack(">I", version << 24 | flags), *parts)


def first_box(file, kind):
    start = file.index(kind) - 4
    return file[start : start + int.from_bytes(file[start : start + 4], "big")]


def heic(picture, mode="RGB", **options):
    size = picture.shape[1], picture.shape[0]
    stream = io.BytesIO()
    options = {"quality": 90, "enc_params": {"preset": "ultrafast"}} | options
    reader("pillow_heif").from_bytes(mode, size, picture.tobytes()).save(stream, **options)
    return stream.getvalue()


def open_heic(path, **options):
    return reader("pillow_heif").open_heif(path, **options)


def size_box(width, height):
    return versioned(b"ispe", struct.pack(">II", width, height))


class Heic:
    """The first item is the primary one."""

    def __init__(self):
        self.items, self.references = [], []

    def add(self, kind, data, *properties, hidden=False, label=b""):
        self.items.append((kind, data, properties, hidden, label))
        return len(self.items)

    def refer(self, kind, source, *targets):
        ids = struct.pack(f">{2 + len(targets)}H", source, len(targets), *targets)
        self.references.append(box(kind, ids))

    def add_picture(self, picture, *properties, hidden=False, size=None):
        file = heic(picture, "RGB" if picture.ndim == 3 else "L")
        stated = size_box(*size or picture.shape[1::-1])
        data = first_box(file, b"mdat")[8:]
        return self.add(b"hvc1", data, first_box(file, b"hvcC"), stated, *properties, hidden=hidden)

    def add_grid(self, tiles, columns, size, *properties, tile_size=None):
        data = struct.pack(">4B2I", 0, 1, len(tiles) // columns - 1, columns - 1, *size)
        grid = self.add(b"grid", data, size_box(*size), *properties)
        ids = [self.add_picture(tile, hidden=True, size=tile_size) for tile in tiles]
        self.refer(b"dimg", grid, *ids)
        return grid

    def _header(self, at):
        entries, places, properties, links = [], [], [], []
        for number, (kind, data, own, hidden, label) in enumerate(self.items, 1):
            fields = struct.pack(">HH4sx", number, 0, kind), label
            entries.append(versioned(b"infe", *fields, version=2, flags=hidden))
            places.append(struct.pack(">HHHII", number, 0, 1, at, len(data)))
            at += len(data)
            links.append(struct.pack(">HB", number, len(own)))
            for each in own:
                properties.append(each)
                is_essential = each[4:8] in (b"hvcC", b"irot", b"imir", b"clap")
                links.append(bytes([len(properties) + 128 * is_essential]))
        count = struct.pack(">H", len(self.items))
        return box(b"ftyp", b"heic\0\0\0\0mif1heic") + versioned(
            b"meta",
            versioned(b"hdlr", b"\0\0\0\0pict", bytes(13)),
            versioned(b"pitm", b"\0\1"),
            versioned(b"iinf", count, *entries),
            versioned(b"iref", *self.references),
            box(b"iprp", box(b"ipco", *properties), versioned(b"ipma", b"\0\0", count, *links)),
            versioned(b"iloc", b"\x44\0", count, *places),
        )

    def bytes(self):
        data = box(b"mdat", *(item[1] for item in self.items))
        return self._header(len(self._header(0)) + 8) + data
