"""Steer a state so that its output ends valid within the length limit.

`phrases` and `derivation` draw short texts from a grammar's `outline`. `search` tries those on a matcher, and
with the reasoning's `preface` that makes a `plan`. `steering` keeps one for each state, and near the limit `narrowing`
forbids the tokens after which none would fit.
"""
