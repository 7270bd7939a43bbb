from django.db import models

import router

client = router.connect(lazy=True, timeout=30)  # as an app does that connects when it loads


class Order(models.Model):
    number = models.IntegerField()


class Run(models.Model):
    number = models.IntegerField()
    job = models.CharField(max_length=32)
