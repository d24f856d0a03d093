name: text
path: ???  # a file, folder or glob of text: a paragraph a line, a blank line between documents
eval_path: null  # files to evaluate on, in the format of `path`
eval_fraction: 0.1  # the end of the text, held out when there is no eval_path
tokenizer: null  # a Hugging Face name or folder; default: model.pretrained's, or one trained here
vocabulary_size: 8192  # at most, for a tokenizer that is trained here
sequence_length: 64  # tokens in a sample
mask_fraction: 0.15  # the share of tokens that the model must predict
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
