from django.apps import AppConfig

from . import install


class SnowshedConfig(AppConfig):
    name = "snowshed.django"
    label = "snowshed"

    def ready(self) -> None:
        install()
