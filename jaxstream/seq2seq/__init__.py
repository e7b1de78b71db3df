"""The layouts of sentences for an encoder and a decoder: buckets and packed pairs."""
