"""The pass manager: pipelines, their text and scripts, instruments and saved IR."""
