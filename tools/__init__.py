"""The `stepwell` command, one module per subcommand."""
