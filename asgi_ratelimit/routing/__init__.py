"""Finding a request's route before the app runs, and the rule and marks that apply to it."""
