"""Write sample files, and read them as the commands do."""

from megafp8.preprocess.documents import DocumentReader, InputConfig, texts


def documents(*inputs, **settings):
    config = InputConfig(input=tuple(map(str, inputs)), **settings)
    return ["|".join(texts(record, config)[0]) for record in DocumentReader(config)]


def notes(*inputs, **settings):
    reader = DocumentReader(InputConfig(input=tuple(map(str, inputs)), **settings))
    list(reader)
    return reader.notes()


def saved(path, data):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
