BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE functions (
	job_id TEXT NOT NULL, 
	id INTEGER NOT NULL, 
	parent INTEGER, 
	depth INTEGER NOT NULL, 
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	module TEXT, 
	source TEXT, 
	phase TEXT NOT NULL, 
	calls BIGINT NOT NULL, 
	seconds DOUBLE, 
	self_seconds DOUBLE, 
	used_bytes BIGINT NOT NULL, 
	self_used_bytes BIGINT NOT NULL, 
	acquired_bytes BIGINT NOT NULL, 
	self_acquired_bytes BIGINT NOT NULL, 
	at_peak_bytes BIGINT NOT NULL, 
	self_at_peak_bytes BIGINT NOT NULL, 
	CONSTRAINT functions_pk PRIMARY KEY (job_id, id), 
	CONSTRAINT functions_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "functions" VALUES('02e7352609459548',0,NULL,0,'scope','forward',NULL,NULL,'forward',1,0.001019011,5.04449999999999820418e-05,1000004,0,1000004,0,1000004,0);
INSERT INTO "functions" VALUES('02e7352609459548',1,0,1,'module','Chain','',NULL,'forward',1,0.000968566,6.54520000000000231818e-05,1000004,0,1000004,0,1000004,0);
INSERT INTO "functions" VALUES('02e7352609459548',2,1,2,'op','aten::tanh','','gradcost/engine/models/zoo/small.py:22','forward',1,0.000838102,0.000838102,1000000,1000000,1000000,1000000,1000000,1000000);
INSERT INTO "functions" VALUES('02e7352609459548',3,1,2,'op','aten::sum','','gradcost/engine/models/zoo/small.py:23','forward',1,6.5012e-05,6.90299999999999133694e-06,4,0,4,0,4,0);
INSERT INTO "functions" VALUES('02e7352609459548',4,3,3,'op','aten::sum','','gradcost/engine/models/zoo/small.py:23','forward',1,5.8109e-05,5.6657e-05,4,4,4,4,4,4);
INSERT INTO "functions" VALUES('02e7352609459548',5,4,4,'op','aten::fill_','','gradcost/engine/models/zoo/small.py:23','forward',1,1.452e-06,1.452e-06,0,0,0,0,0,0);
INSERT INTO "functions" VALUES('02e7352609459548',6,NULL,0,'scope','loss',NULL,NULL,'forward',1,1.4247e-05,1.4247e-05,0,0,0,0,0,0);
INSERT INTO "functions" VALUES('02e7352609459548',7,NULL,0,'scope','backward',NULL,NULL,'backward',1,0.001100904,0.000270987,1000004,0,1000004,0,1000004,0);
INSERT INTO "functions" VALUES('02e7352609459548',8,7,1,'op','aten::ones_like',NULL,NULL,'backward',1,1.3706e-05,1.2805e-05,4,4,4,4,4,4);
INSERT INTO "functions" VALUES('02e7352609459548',9,8,2,'op','aten::fill_',NULL,NULL,'backward',1,9.01e-07,9.01e-07,0,0,0,0,0,0);
INSERT INTO "functions" VALUES('02e7352609459548',10,7,1,'autograd','SumBackward0','','gradcost/engine/models/zoo/small.py:23','backward',1,1.565e-05,1.565e-05,0,0,0,0,0,0);
INSERT INTO "functions" VALUES('02e7352609459548',11,7,1,'autograd','TanhBackward0','','gradcost/engine/models/zoo/small.py:22','backward',1,0.000790602,1.05389999999999477153e-05,1000000,0,1000000,0,1000000,0);
INSERT INTO "functions" VALUES('02e7352609459548',12,11,2,'op','aten::tanh_backward','','gradcost/engine/models/zoo/small.py:22','backward',1,0.000780063,0.000780063,1000000,1000000,1000000,1000000,1000000,1000000);
INSERT INTO "functions" VALUES('02e7352609459548',13,7,1,'autograd','AccumulateGrad','','gradcost/engine/models/zoo/small.py:22','backward',1,9.959e-06,9.959e-06,0,0,0,0,0,0);
CREATE TABLE jobs (
	number INTEGER NOT NULL, 
	id TEXT NOT NULL, 
	idempotency_key TEXT, 
	name TEXT NOT NULL, 
	strategy TEXT NOT NULL, 
	device TEXT NOT NULL, 
	needs_code BOOLEAN NOT NULL, 
	status TEXT NOT NULL, 
	attempt INTEGER NOT NULL, 
	lost_leases INTEGER NOT NULL, 
	lease_ends DOUBLE, 
	worker TEXT, 
	progress TEXT, 
	created_at DATETIME NOT NULL, 
	started_at DATETIME, 
	finished_at DATETIME, 
	error_kind TEXT, 
	error_message TEXT, 
	error_traceback TEXT, 
	spec JSON NOT NULL, 
	CONSTRAINT jobs_pk PRIMARY KEY (number), 
	CONSTRAINT jobs_id_unique UNIQUE (id), 
	CONSTRAINT jobs_idempotency_key_unique UNIQUE (idempotency_key)
);
INSERT INTO "jobs" VALUES(1,'02e7352609459548',NULL,'chain-plain','plain','auto',0,'succeeded',1,0,NULL,'worker',NULL,'2026-12-25 13:29:16.871760','2026-12-25 13:29:16.879111','2026-12-25 13:29:16.884531',NULL,NULL,NULL,'{"name": "chain-plain", "model": {"kind": "zoo", "name": "chain", "args": {"n": 2}}, "batch_size": 8, "loss": null, "reduction": null, "strategy": {"kind": "plain"}, "optimizer": {"kind": "none", "lr": 0.001, "momentum": 0.0, "implementation": null}, "accumulate": 1, "precision": "fp32", "device": "auto", "threads": 1, "eval_mode": false, "backward": true, "seed": 0, "steps": 1, "estimate": false, "time_limit_seconds": null, "memory_limit": null, "labels": {"kept": "yes"}}');
CREATE TABLE labels (
	job_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	CONSTRAINT labels_pk PRIMARY KEY (job_id, "key"), 
	CONSTRAINT labels_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('02e7352609459548','kept','yes');
CREATE TABLE logs (
	job_id TEXT NOT NULL, 
	text TEXT NOT NULL, 
	CONSTRAINT logs_pk PRIMARY KEY (job_id), 
	CONSTRAINT logs_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "logs" VALUES('02e7352609459548','a line of the log
');
CREATE TABLE profiles (
	job_id TEXT NOT NULL, 
	format INTEGER NOT NULL, 
	peak_bytes BIGINT NOT NULL, 
	resident_bytes BIGINT NOT NULL, 
	step_peak_bytes BIGINT NOT NULL, 
	leak_bytes_per_step BIGINT, 
	step_seconds DOUBLE, 
	document JSON NOT NULL, 
	CONSTRAINT profiles_pk PRIMARY KEY (job_id), 
	CONSTRAINT profiles_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "profiles" VALUES('02e7352609459548',1,3000008,1000000,2000008,0,1.19960899974103085696e-03,'{"format": 1, "spec": {"name": "chain-plain", "model": {"kind": "zoo", "name": "chain", "args": {"n": 2}}, "batch_size": 8, "loss": null, "reduction": null, "strategy": {"kind": "plain"}, "optimizer": {"kind": "none", "lr": 0.001, "momentum": 0.0, "implementation": null}, "accumulate": 1, "precision": "fp32", "device": "auto", "threads": 1, "eval_mode": false, "backward": true, "seed": 0, "steps": 1, "estimate": false, "time_limit_seconds": null, "memory_limit": null, "labels": {"kept": "yes"}}, "environment": {"gradcost": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "libraries": {"transformers": "5.27.1"}, "platform": "Linux-x86_64", "device": "cpu", "device_name": "AMD EPYC", "cpu_capability": "AVX2", "cuda": null, "threads": 1, "optimizer_implementation": null}, "estimated": false, "memory": {"peak_bytes": 3000008, "resident_bytes": 1000000, "step_peak_bytes": 2000008, "requested_peak_bytes": null, "reserved_peak_bytes": null, "peak_phase": "backward", "at_peak": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 1000000, "optimizer": 0, "activations": 1000004, "temporary": 4, "other": 0}, "at_peak_sites": [{"category": "activations", "module": "", "source": "gradcost/engine/models/zoo/small.py:22", "function": "aten::tanh", "bytes": 1000000}, {"category": "gradients", "module": "", "source": "gradcost/engine/models/zoo/small.py:22", "function": "aten::tanh_backward", "bytes": 1000000}, {"category": "parameters", "module": "", "source": "gradcost/engine/models/zoo/small.py:16", "function": "aten::ones", "bytes": 1000000}, {"category": "activations", "module": "", "source": "gradcost/engine/models/zoo/small.py:23", "function": "aten::sum", "bytes": 4}, {"category": "temporary", "module": null, "source": null, "function": "aten::ones_like", "bytes": 4}], "timeline": [{"seconds": 0.0, "phase": "forward", "live_bytes": 1000000, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 0, "optimizer": 0, "activations": 0, "temporary": 0, "other": 0}}, {"seconds": 0.000165741, "phase": "forward", "live_bytes": 2000000, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 0, "optimizer": 0, "activations": 1000000, "temporary": 0, "other": 0}}, {"seconds": 0.001021385, "phase": "forward", "live_bytes": 2000004, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 0, "optimizer": 0, "activations": 1000004, "temporary": 0, "other": 0}}, {"seconds": 0.001319895, "phase": "backward", "live_bytes": 2000008, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 0, "optimizer": 0, "activations": 1000004, "temporary": 4, "other": 0}}, {"seconds": 0.001418269, "phase": "backward", "live_bytes": 3000008, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 1000000, "optimizer": 0, "activations": 1000004, "temporary": 4, "other": 0}}, {"seconds": 0.002176221, "phase": "backward", "live_bytes": 2000008, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 1000000, "optimizer": 0, "activations": 4, "temporary": 4, "other": 0}}, {"seconds": 0.002219562, "phase": "backward", "live_bytes": 2000004, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 1000000, "optimizer": 0, "activations": 4, "temporary": 0, "other": 0}}, {"seconds": 0.002274124, "phase": "forward", "live_bytes": 2000000, "by_category": {"parameters": 1000000, "buffers": 0, "inputs": 0, "gradients": 1000000, "optimizer": 0, "activations": 0, "temporary": 0, "other": 0}}], "leak_bytes_per_step": 0, "leak_sites": [], "resident_samples_bytes": [1000000, 1000000, 1000000, 1000000]}, "time": {"step_seconds": 0.0011996089997410309, "samples_seconds": [0.0011996089997410309], "recorded_seconds": 0.002330189}, "check": {"passed": null, "max_error": null, "note": "Plain autograd is what other strategies are held against."}, "strategy": {"kind": "plain"}, "notes": []}');
CREATE TABLE traces (
	job_id TEXT NOT NULL, 
	gzipped_json BLOB NOT NULL, 
	CONSTRAINT traces_pk PRIMARY KEY (job_id), 
	CONSTRAINT traces_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "traces" VALUES('02e7352609459548',X'1F8B0800AC6F2E6B00FFBD58C96EDB3010FD9540E784E1A2D5B736287AEAA92950A0280C46626221DA205229DC20FFDE21E558B2435992A3D407432B39EFCD9B4DCF8EAA792CBE3C8942496775F1EBD9A9D2040EC8E585A3BA237D0FC3A56A0307CE37070E0B9E0B7D52D5652CA45C9B73B8CEEB07FDF4F3FE8178C3D3E2AACAE0DF7979B9843B73B7509B5AF0647807A94435B6741021DF8FF6107EF621DC97F51F5E27FA52CC950625E3B2326892A6D66C6012214C34297B78D5864B4340EFEDBC4C9A4C5F2C9A2C838765D9D471FF5CC46591183211C67AD576D1468A647DB75542DF2258FF5CBD975A57823F1EDF192191508658A4976DBD7500F5463BA3077467F11E69E487C8F3FDC9401DBDD6699818D66C975C16A6071C7A0330B912C56AA578B1E9612DABCEA3210B11C1F44C9CCE43CD93B894EA5A140F6921AE814691C9EBBF65792D739E65A8DAAE2835DC1CB81CC3BEEDB6162E7480D95D8EC75C8E09451E0EED3E6FC9904D3EC085EF81B63F960A7648850FC6122AAEB077CC844DF6EE38FA0045E140708FA1F7B410F4BBD322FB50F0D3847084DE43A0816839F4CC05FF9D447F9F66D97AC0FB04B9DE7F75BED910D0BFC90836FD8F2A9F508A70A86563C9765929E589ACEE22EA06933D3F9AD30118AC67F3EB79C82015BB4309EE8EC78F23350BEA088ADA3AF25A92F735ABFFFACCA205CBB6AB2E9BCD198E10A33A1F58FCD8C6705908B9CED24753987785BA9FD309438151D552780962B0E06281CA28194B53A702557BD3DE819CE74DDDD100361D0007AE3C4BACCC0F200C99DD7DDF9BFCF34EAFB8E73BDEA85217D25E9FE5215F4B60A20317C8C504BA1D6FB190656180A8E9E82C22BE856E641A0D4184913FD09C587D7D0E11B6EE04366EF75DB63B611145A6C1180C6DDDA9AD2D39AD1FDE41080D9FAF25F681F2B0B212E276DF4559A1248C90C70632DEA7386EF22683C4F7751721BB84F73668221479F6FEE5A3B462765CAA828353F7CAB8E94F6559FA242EDAA1A8EF73552A9EEDC724F32EAF61F654A2EEA6277D59A7967437D79A9C16ABF489ABB42C5EA75925F2AAAC79BDD503D95893095D72E076A13DC7546A26BAB34D6D0742FDFA2C8331941B1676FA9A6FB1E9AACE21B71B616759CC60CA0EA3F7586C26A0E52C1E9D3C5C1222DAFBAC30876366BC3AD1E24E038732B6333D663725818F287D8F9ADF69B796565F1BA31653D086E77745640ED36DFC4D54F310D3C7168F250C4A0317AA5E3799CCB77862C618B2D892317E03ED492AE163DCF636CDC58F22359FBB72E9BCFC0307066BBE0B140000');
CREATE TABLE workers (
	id TEXT NOT NULL, 
	devices JSON NOT NULL, 
	allow_code BOOLEAN NOT NULL, 
	lease_ends DOUBLE NOT NULL, 
	CONSTRAINT workers_pk PRIMARY KEY (id)
);
CREATE INDEX jobs_by_status ON jobs (status, number);
CREATE INDEX jobs_by_name ON jobs (name, number);
CREATE INDEX labels_by_value ON labels ("key", value);
COMMIT;
