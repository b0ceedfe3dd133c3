"""The observer: it watches a user's command from inside its Python processes, and stops it after enough steps.

Of the user's environment it needs torch alone. docs/commands.md says what it does.
"""
