"""Flag definitions that several commands use. Importing a module defines its flags."""
