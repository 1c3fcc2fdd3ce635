import os
import secrets

from psycopg.conninfo import conninfo_to_dict

INSTALLED_APPS = ["snowshed.django", "shop"]

_database = conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.pop("dbname"),
        "OPTIONS": _database,
        "CONN_MAX_AGE": 60,
    }
}

ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.views"
# The shop signs nothing.
SECRET_KEY = secrets.token_hex()
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
