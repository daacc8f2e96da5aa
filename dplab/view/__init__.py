"""Charts and the dashboard: the only user of Plotly and ipywidgets."""
