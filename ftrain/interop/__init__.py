"""Imports and exports weights in other tools' formats: Hugging Face, PEFT, Meta and llm.c."""
