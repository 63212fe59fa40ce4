"""A conversation on the terminal: `python chat.py BUNDLE tokenizer.json`.

BUNDLE is compiled with `--generate`, from a model that takes ChatML, as SmolLM2 and Qwen do.
"""

import runpy
import sys
from pathlib import Path

from tokenizers import Tokenizer

folder, tokenizer = Path(sys.argv[1]), Tokenizer.from_file(sys.argv[2]).compile()
end, history = tokenizer.token_to_id("<|im_end|>"), []

with runpy.run_path(folder / "model.py")["Model"](folder) as model:
    for line in sys.stdin:
        history += tokenizer.encode(f"<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n").ids
        text = tokenizer.decode_stream()
        for token in model.generate(history, max_new_tokens=64, eos=end):
            history.append(token)
            print(text.step(token) or "", end="", flush=True)
        history += tokenizer.encode("<|im_end|>\n").ids
        print()
