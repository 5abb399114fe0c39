"""From a flow table to model inputs: encodings, label families, host context and sequences."""
