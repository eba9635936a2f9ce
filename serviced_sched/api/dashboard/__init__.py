"""The dashboard's data and its static files, which `routes/dashboard.py` serves.

To read the browser's code, start at `app.js`.
"""
