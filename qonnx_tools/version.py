"""The version of the package, which generated files state too."""

VERSION = "0.2.0.dev0"
