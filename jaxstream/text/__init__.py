"""From text to tokens: readers, vocabularies, tokenizers and `prepare`."""
