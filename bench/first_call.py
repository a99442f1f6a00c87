"""Run in a fresh process: the seconds to import an encoder, to build it, and to call it twice."""

import json
import sys
import time
from importlib import import_module


def main(module, kind, keywords, path):
    import torch  # Everyone pays for this, and for the GPU's context.

    inputs, spans = torch.load(path), {}
    device = inputs[0].device

    def timed(name, call):
        start = time.perf_counter()
        result = call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        spans[name] = time.perf_counter() - start
        return result

    build = timed("import", lambda: getattr(import_module(module), kind))
    model = timed("build", lambda: build(**json.loads(keywords)).eval().to(device))
    with torch.no_grad():
        timed("first", lambda: model(*inputs))
        timed("second", lambda: model(*inputs))
    print(json.dumps(spans))


if __name__ == "__main__":
    main(*sys.argv[1:])
