"""Turns a flow table into a model's inputs: encodings, label families, host context and sequences."""
