"""Runs a Plan: joins the ranks, makes the state, and follows the program of each step."""
