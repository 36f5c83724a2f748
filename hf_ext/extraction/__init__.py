"""`extract()`: documents in, records out.

`fields` divides the schema. Quotes are found by `search`, weighed by `evidence`, and settled by `competition`; the rest
is written under a grammar, in `writing`. `windows` cuts a long document, and `merging` joins what its parts gave.
"""
