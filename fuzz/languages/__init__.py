"""The kinds of program that the fuzzer writes."""
