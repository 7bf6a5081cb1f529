"""`fxnan audit`: analyse a project's models, and judge the reports against what it has accepted."""
