"""served.py as Celery tasks."""

import served
from celery import Celery

app = Celery(broker=served.settings["url"])
app.conf.task_default_queue = served.prefix + "queue"
app.conf.worker_prefetch_multiplier = 1
app.task(name="obey")(served.obey)
