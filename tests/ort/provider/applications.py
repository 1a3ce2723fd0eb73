"""Uses other people's packages as their manuals say, and prints each one's answer as JSON.

    python applications.py FOLDER NAME...

It knows nothing of Tilewright. With its answers it prints the providers of the sessions in use.
"""

import gc
import json
import sys
from pathlib import Path

import numpy as np


def picture(text, size, path):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((10, 10), text, "black", ImageFont.load_default(32))
    image.save(path)
    return path


def magika(folder):
    from magika import Magika

    tool = Magika()
    results = [tool.identify_bytes(Path(x.__file__).read_bytes()) for x in (json, np)]
    results.append(tool.identify_bytes(json.dumps({str(n): [n] for n in range(99)}).encode()))
    return tool, [x.output.label for x in results], [x.score for x in results]


def ddddocr(folder):
    from ddddocr import DdddOcr

    tool = DdddOcr(show_ad=False)
    path = picture("k7m3", (110, 56), folder / "code.png")
    return tool, [tool.classification(path.read_bytes())], []


def rapidocr(folder):
    from rapidocr import RapidOCR

    tool = RapidOCR()
    result = tool(picture("Tiles and loops\nrun 2 times", (320, 110), folder / "page.png"))
    return tool, list(result.txts), [*map(float, result.scores), *result.boxes.ravel().tolist()]


def main(folder, *names):
    for name in names:
        tool, texts, numbers = globals()[name](Path(folder))
        kind = sys.modules["onnxruntime"].InferenceSession
        providers = [x.get_providers()[0] for x in gc.get_objects() if type(x) is kind]
        answer = {"name": name, "texts": texts, "numbers": numbers, "providers": providers}
        print(json.dumps(answer), flush=True)
        del tool
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
