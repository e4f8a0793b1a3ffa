"""From files to batches of tokens. Nothing here imports JAX. Start at `dataset.py`.

sources, listing, files            which files a name in `data.train` stands for, and what they hold
readers, records                   a file as records, in any format
chat/                              a record as a conversation, its chat template and its loss mask
tokenizer, tokenizer_files         tokenizers; `model_folder` fetches their files
prepare, cache, encoding           tokenizing each source once, on one machine or many
store, pretokenized                reading and writing token files
post_training                      preference pairs and prompts, as sources, tokens and rows
rows, dataset                      tokens as rows, the order of the rows, and the batch of a step
"""
