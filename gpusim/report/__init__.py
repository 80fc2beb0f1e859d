"""The tables, sentences, charts and pages that commands write for people to read."""
