"""The peer of `decode.py`: answers each line of JSON with `transformers.generate`'s texts and time."""

import json
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
for job in map(json.loads, sys.stdin):
    started = time.perf_counter()
    inputs = tokenizer(job["prompts"], padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=job["tokens"], do_sample=False, pad_token_id=tokenizer.pad_token_id)
    new = ids[:, inputs.input_ids.shape[1] :]
    texts = tokenizer.batch_decode(new, skip_special_tokens=True)
    written = int((new != tokenizer.pad_token_id).sum())
    print(json.dumps({"texts": texts, "tokens": written, "seconds": time.perf_counter() - started}), flush=True)
