"""Weights in other tools' formats, in and out: Hugging Face, PEFT, Meta and llm.c."""
