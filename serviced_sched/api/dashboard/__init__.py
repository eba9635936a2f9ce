"""The dashboard's files, which `dashboard_routes` serves as they are. Start at `app.js`."""
