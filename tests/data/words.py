"""A tokenizer whose tokens can be read off, and the parts of a conversation."""

import json
import struct
from pathlib import Path

import numpy as np
import tokenizers

EOS = "<|endoftext|>"
CHATML = (
    "{% for t in tools or [] %}TOOL {{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_byte_tokenizer(special=("<|im_start|>", "<|im_end|>"), plain=(), bos=None, **config):
    """One token a byte, then EOS (256) and the tokens given, in the folder `bytes`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens([EOS, *special, *filter(None, [bos])])
    made.add_tokens(list(plain))
    if bos:
        start = [(bos, made.token_to_id(bos))]
        made.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", None, start)
        config["bos_token"] = bos
    return save_tokenizer(made, **config)


def save_tokenizer(made, **config):
    Path("bytes").mkdir(exist_ok=True)
    made.save("bytes/tokenizer.json")
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    Path("bytes/tokenizer_config.json").write_text(json.dumps(usual | config))
    return made


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, name="look"):
    function = {"name": name, "arguments": arguments}
    return answer("", tool_calls=[{"type": "function", "function": function}])


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_megatron(prefix, documents, dtype="<i4"):
    lengths = np.array(list(map(len, documents)), "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    code, count = {"<i4": 4, "<u2": 8}[dtype], len(documents)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    index = header + lengths.tobytes() + offsets.tobytes() + np.arange(count + 1).tobytes()
    write_files(
        {f"{prefix}.idx": index, f"{prefix}.bin": np.concatenate(documents).astype(dtype).tobytes()}
    )
